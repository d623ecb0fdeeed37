#include "graph/runtime/factory.h"

#include <elf.h>

#include <cstring>
#include <utility>

#include "graph/runtime/given_params.h"
#include "graph/tvm/blob.h"
#include "graph/tvm/tvm_program.h"
#include "graph/tvm/tvm_type.h"
#include "kernels/base/text.h"
#include "kernels/foreign/tvm/tvm_abi.h"
#include "kernels/foreign/tvm/tvm_system.h"

namespace opbridge {
namespace {

namespace fs = std::filesystem;
using Tensors = std::vector<StoredTensor>;

void check_runnable(const Blob& blob, const std::string& name) {
  for (const Blob::Record& record : blob.records) {
    if (record.key == "AotExecutorFactory") {
      refuse(name,
             ": it was built for TVM's AOT executor (AotExecutorFactory), so it has no graph. "
             "Build it with the graph executor.");
    }
  }
}

struct Export {
  std::unique_ptr<LibraryImage> image;
  Blob blob;

  std::shared_ptr<const Module> open() { return Module::open(std::move(image), blob.cuda); }
};

/// The blob is read from the file and left out of the copy, so that the weights are held once.
Export read_export(const Source& source, const fs::path& path) {
  Export result{LibraryImage::read(source, {}, path), {}};
  if (const auto place = find_blob(*result.image)) {
    result.blob = read_blob(source.slice(place->offset, place->size));
    result.image->leave_out(*place);
  }
  check_runnable(result.blob, source.name());
  for (const Blob::Constants& constants : result.blob.constants_by_symbol) {
    if (!result.image->elf().exports.contains("__init_" + constants.symbol)) continue;
    refuse(source.name(), ": ", in_quotes("__init_" + constants.symbol),
           " takes its constants as TVM's C++ objects, which opbridge does not have. Build the "
           "model without that external code generator.");
  }
  return result;
}

/// The tensors that the user has `given` replace those `held` by the graph's own file.
Factory with_weights(std::shared_ptr<const Program> program, const Tensors& held,
                     const Tensors& given) {
  check_given_params(given, *program, program->interface().weights());
  std::map<std::string_view, const StoredTensor*> by_name;
  for (const Tensors* tensors : {&held, &given}) {
    for (const StoredTensor& tensor : *tensors) by_name[tensor.name] = &tensor;
  }
  Factory factory{std::move(program), {}};
  const Program::Interface& interface = factory.program->interface();
  for (const Program::Argument& weight : interface.weights()) {
    const auto found = by_name.find(weight.name);
    if (found == by_name.end()) {
      refuse(interface.name, ": there is no value for the weight ", in_quotes(weight.name), ".");
    }
    check_stored(*found->second, weight);
    factory.weights.push_back(*found->second);
  }
  return factory;
}

template <class Kernels>
Factory tvm_factory(const Blob::Factory& parts, const Blob& blob, const Kernels& kernels,
                    const Tensors& extra, const Framework& framework) {
  TvmProgram::Text text{
      read_graph_text(parts.graph_json), parts.module_name, {}, copy_regions(blob)};
  for (const Tensors* tensors : {&parts.params, &extra}) {
    for (const StoredTensor& tensor : *tensors) text.weights.insert(tensor.name);
  }
  return with_weights(
      std::make_shared<const TvmProgram>(std::move(text), kernels, parts.graph_json.name(),
                                         framework.host(), &framework),
      parts.params, extra);
}

Factory bundle_factory(const Source& source, const ProgramReaders& readers, const Tensors& extra,
                       const Framework& framework) {
  const Bundle bundle(source);
  const auto reader = readers.find(bundle.kind());
  if (reader == readers.end()) {
    refuse(bundle.name(), ": it holds a graph of kind ", in_quotes(bundle.kind()),
           ", which this opbridge does not know. Upgrade opbridge.");
  }
  std::shared_ptr<const Program> program = reader->second(bundle, framework);
  const bool has_weights = bundle.sections().contains(kWeightsSection);
  if (!has_weights && extra.empty()) return {std::move(program), {}};
  return with_weights(std::move(program),
                      has_weights ? read_params(bundle.section(kWeightsSection)) : Tensors{},
                      extra);
}

}  // namespace

Factory open_graph(const GraphFiles& files, const ProgramReaders& readers,
                   const Framework& framework) {
  const Source source = Source::open(files.graph);
  const Tensors params = files.params ? read_params(Source::open(*files.params)) : Tensors{};
  const bool is_bundle = source.starts_with(kBundleMagic);
  if (files.module && (is_bundle || source.starts_with(ELFMAG))) {
    refuse(source.name(), ": it holds its own kernels. Leave out 'module', or pass graph JSON.");
  }
  if (is_bundle) return bundle_factory(source, readers, params, framework);
  if (source.starts_with(kParamsMagic)) {
    refuse(source.name(), ": it is a params file. Pass the graph first, and this as 'params'.");
  }
  if (source.starts_with(ELFMAG)) {
    Export library = read_export(source, files.graph);
    if (!library.blob.factory) {
      refuse(source.name(),
             ": it has kernels but no graph. Pass the graph's JSON, and this as 'module'.");
    }
    return tvm_factory(*library.blob.factory, library.blob, library.open(), params, framework);
  }
  if (!files.module) {
    static_cast<void>(parse_tvm_graph(read_graph_text(source), source.name()));
    refuse(source.name(), ": it is a graph without kernels. Pass their library as 'module'.");
  }
  Export library = read_export(Source::open(*files.module), *files.module);
  return tvm_factory({source, {}, "default"}, library.blob, library.open(), params, framework);
}

std::shared_ptr<const Module> open_module(const fs::path& path) {
  return read_export(Source::open(path), path).open();
}

std::shared_ptr<const Module> open_module(const Source& file) {
  return read_export(file, file.name()).open();
}

Factory open_bundle(const Source& source, const ProgramReaders& readers,
                    const Framework& framework) {
  return bundle_factory(source, readers, {}, framework);
}

Factory open_system_graph(const std::string& prefix, const Framework& framework) {
  const std::string name =
      prefix.empty() ? "the system library" : "system library " + in_quotes(prefix);
  const auto* start = static_cast<const char*>(system_symbol(concat(prefix, kBlobSymbol)));
  if (start == nullptr) {
    refuse(name, ": nothing registered ", prefix, kBlobSymbol,
           ". Link the program with all the objects "
           "that TVM exported, and with opbridge::tvm_system_library.");
  }
  std::uint64_t size = 0;
  std::memcpy(&size, start, sizeof(size));
  const Blob blob = read_blob(Source({start, sizeof(size) + size}, name));
  check_runnable(blob, name);
  if (!blob.factory)
    refuse(name, ": it has kernels but no graph. Export what relay.build returned.");
  const auto find = [&](const std::string& function) -> std::optional<Kernel> {
    void* address = system_symbol(prefix + function);
    if (address == nullptr) address = system_symbol(function);
    if (address == nullptr) return std::nullopt;
    return Kernel{reinterpret_cast<OpbridgeKernel>(address)};
  };
  if (!blob.cuda.empty()) link_system_imports(prefix, blob.cuda, name);
  return tvm_factory(*blob.factory, blob,
                     TvmKernels{name, find, kWidestAlignment, !blob.cuda.empty()}, {}, framework);
}

void check_stored(const StoredTensor& tensor, const Program::Argument& argument) {
  if (from_tvm(tensor.dtype) == argument.dtype && tensor.shape == argument.shape) return;
  refuse(tensor.data.name(), ": tensor ", in_quotes(tensor.name), " is ",
         type_text(tvm_dtype_name(tensor.dtype), tensor.shape), ", but the graph needs ",
         type_text(name_of(argument.dtype), argument.shape),
         ". Pass the params that were built with this graph.");
}

Buffer read_stored(const StoredTensor& tensor, const Host& host) {
  Buffer buffer = allocate_aligned(host, tensor.data.size(), kWidestAlignment, kCpu);
  tensor.data.read(0, buffer.data, tensor.data.size());
  return buffer;
}

BundleWriter bundle_of(const Program& program) {
  BundleWriter writer(program.kind());
  program.write(writer);
  return writer;
}

void write_weights(const Program& program, std::span<const void* const> data,
                   BinaryWriter& writer) {
  std::vector<NamedTensor> tensors;
  for (const Program::Argument& weight : program.interface().weights()) {
    tensors.push_back({weight.name, weight.dtype, weight.shape, data[tensors.size()]});
  }
  write_params(tensors, writer);
}

}  // namespace opbridge
