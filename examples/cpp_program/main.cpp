// Runs an op, a bundle and an AOTInductor package with LibTorch alone. export.py writes the last
// two.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/linspace.h>
#include <opbridge/graph.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <iostream>

namespace {

c10::IValue call(const char* op, torch::jit::Stack arguments) {
  c10::Dispatcher::singleton().findSchemaOrThrow(op, "").callBoxed(arguments);
  return arguments.back();
}

void print(const char* title, const at::Tensor& values) {
  std::cout << title << ":";
  for (const at::Tensor& value : values.flatten().unbind()) std::cout << " " << value.item<float>();
  std::cout << "\n";
}

}  // namespace

int main() try {
  const at::Tensor x = at::linspace(-1, 1, 3);

  call("opbridge::load_module", {"softplus.so", "mine", std::nullopt});
  print("op", call("mine::softplus", {x}).toTensor());

  // The package names mine::softplus, so the module must be loaded first.
  torch::inductor::AOTIModelPackageLoader package("model.pt2");
  print("package", package.run({x}).at(0));

  // A bundle carries its own kernels.
  opbridge::GraphExecutor executor = opbridge::GraphFactory::load("model.opb").create_executor();
  executor.set_input(0, x);
  executor.run();
  print("bundle", executor.get_output(0));
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
