// A user's program, with a system library linked in. It prints what the C++ API gives it.
#include <ATen/ops/ones.h>
#include <opbridge/graph.h>

#include <iostream>

namespace {

void run(opbridge::GraphExecutor executor) {
  try {
    executor.set_input(0, at::ones({3}));
    executor.run();
    std::cout << executor.get_output(0).const_data_ptr<float>()[2] << '\n';
  } catch (const std::exception& error) {
    std::cout << error.what() << '\n';
  }
}

}  // namespace

int main() {
  const auto linked = opbridge::GraphFactory::system_library();
  run(linked.create_executor());
  std::cout << linked.module_name() << ' ' << linked.graph_json().substr(0, 8) << ' '
            << linked.params().begin()->first << '\n';
  linked.save_params("saved.params");

  const auto factory = opbridge::GraphFactory::load("net.opb");
  opbridge::GraphExecutor first = factory.create_executor();
  opbridge::GraphExecutor bare = factory.without_params().create_executor();
  std::cout << first.input_names().at(0) << ' ' << first.output_count() << ' '
            << first.get_input("gain").is_same(factory.create_executor().get_input("gain")) << '\n';
  run(bare);
  bare.load_params("saved.params");
  run(bare);
  first.set_input("gain", at::ones({3}));
  bare.share_params(first);
  run(bare);
  run(factory.create_executor());
  try {
    first.load_params("misnamed.params");
  } catch (const std::exception& error) {
    std::cout << std::string(error.what()).substr(0, 85) << '\n';
  }
  run(first);
  factory.save("again.opb");
  try {
    static_cast<void>(factory.create_executor(at::kCUDA));
  } catch (const std::exception& error) {
    std::cout << error.what() << '\n';
  }
}
