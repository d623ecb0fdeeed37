#include "graph/codegen/cpu/cpu_terms.h"

#include <algorithm>

#include "graph/codegen/loops.h"
#include "graph/ir/match.h"
#include "kernels/base/error.h"

namespace opbridge {
namespace {

using Kind = Fused::Term::Kind;

bool is_number(const Fused::Term& term) {
  return term.kind == Kind::kInteger || term.kind == Kind::kReal;
}

std::string cast(DType dtype, const std::string& value) {
  return concat("cast<", dtype == DType::kBool ? "bool" : CpuTerms::memory_type(dtype), ">(", value,
                ")");
}

}  // namespace

CpuTerms::CpuTerms(const Fused& fused, int vector_bytes) : fused_(fused) {
  const bool is_wide = std::ranges::any_of(fused.terms, [](const Fused::Term& term) {
    return !is_number(term) && (size_of(term.dtype) == 8 || size_of(term.compute) == 8);
  });
  lanes_ = vector_bytes / (is_wide ? 8 : 4);
}

std::string CpuTerms::size(const Size& size) { return size_text(size, arguments_); }

std::string_view CpuTerms::memory_type(DType dtype) {
  switch (dtype) {
    case DType::kBool:
    case DType::kUInt8:
      return "unsigned char";
    case DType::kInt8:
      return "signed char";
    case DType::kInt16:
      return "short";
    case DType::kInt32:
      return "int";
    case DType::kInt64:
      return "long";
    case DType::kFloat16:
      return "Half";
    case DType::kBFloat16:
      return "BFloat16";
    default:
      return dtype == DType::kFloat32 ? "float" : "double";
  }
}

std::string CpuTerms::vector_type(DType dtype) const {
  return concat("Vec<", memory_type(register_type(dtype)), ", ", lanes_, ">");
}

std::string CpuTerms::constant(DType dtype) const {
  return concat("constant<", memory_type(register_type(dtype)), ", ", lanes_, ">");
}

std::string CpuTerms::number(const Fused::Term& term) {
  return term.kind == Kind::kReal ? literal(term.real) : size(term.size);
}

std::string CpuTerms::address(const Fused::Access& access) {
  return address_text(access, arguments_);
}

std::string CpuTerms::load(const Fused::Access& access, bool is_tail) {
  const Size& stride = access.strides.back();
  const char* end = is_tail ? ", count)" : ")";
  if (stride == 0) return concat("broadcast<", lanes_, ">(", address(access), ")");
  if (stride == 1) return concat("read<", lanes_, ">(", address(access), end);
  return concat("gather<", lanes_, ">(", address(access), ", ", size(stride), end);
}

std::string CpuTerms::store(const Fused::Access& access, const std::string& value, bool is_tail) {
  const Size& stride = access.strides.back();
  const char* end = stride == 0 ? ", 1);" : is_tail ? ", count);" : ");";
  if (stride == 1) return concat("write(", address(access), ", ", value, end);
  return concat("scatter(", address(access), ", ", value, ", ", size(stride), end);
}

std::string CpuTerms::dot(const Fused::Term& term, bool is_tail) {
  // One factor is the same in every lane, unless the lanes run along a batch.
  const std::size_t shared = term.accesses[0].strides.back() == 0 ? 0 : 1;
  const std::size_t own = 1 - shared;
  const std::string x = address(term.accesses[shared]);
  const std::string y = address(term.accesses[own]);
  const Size& x_lane = term.accesses[shared].strides.back();
  const Size& y_lane = term.accesses[own].strides.back();
  const std::string end =
      concat(size(y_lane), ", ", size(term.size), ", ", is_tail ? "count" : concat(lanes_), ")");
  const std::string x_step = size(term.steps[shared]);
  const std::string y_step = size(term.steps[own]);
  if (x_lane != 0) {
    return concat("dot_lanes<", lanes_, ">(", x, ", ", x_step, ", ", size(x_lane), ", ", y, ", ",
                  y_step, ", ", end);
  }
  if (term.steps[0] == 1 && term.steps[1] == 1) {
    return concat("dot_rows<", lanes_, ", ", !is_tail, ">(", x, ", ", y, ", ", end);
  }
  return concat("dot_columns<", lanes_, ", ", y_lane == 1, ">(", x, ", ", x_step, ", ", y, ", ",
                y_step, ", ", end);
}

std::string CpuTerms::value(const Fused::Term& term, const std::vector<std::string>& inputs,
                            bool is_tail) {
  if (is_number(term)) return concat(constant(term.dtype), "(", number(term), ")");
  if (term.kind == Kind::kLoad) return load(term.accesses[0], is_tail);
  if (term.kind == Kind::kDot) return dot(term, is_tail);
  if (term.kind == Kind::kFormula) {
    return cast(term.dtype, formula_text(*term.row, inputs, constant(term.compute)));
  }
  // A number is converted before it becomes a vector, which might be wider than a register.
  const Fused::Term& from = fused_.terms[term.inputs[0]];
  if (!is_number(from)) return cast(term.dtype, inputs[0]);
  const char* end = term.dtype == DType::kBool ? " != 0)" : ")";
  return cast(term.dtype, concat(constant(term.dtype), "(", number(from), end));
}

std::string CpuTerms::reducer(const Fused::Term& term) const {
  const Gathering gathering = term.row->gathering;
  if (gathering == Gathering::kSum) return concat("Sum<", vector_type(term.dtype), ">{}");
  const char* fold = gathering == Gathering::kMax   ? "kMax"
                     : gathering == Gathering::kMin ? "kMin"
                                                    : "kProduct";
  return concat("Folded<Fold::", fold, ", ", vector_type(term.dtype), ">{", constant(term.dtype),
                "(", identity_of(term), ")}");
}

}  // namespace opbridge
