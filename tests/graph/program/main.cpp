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

float first_of(const at::Tensor& tensor) { return *tensor.const_data_ptr<float>(); }

/// Its model stores `x` as row `at` of a buffer, doubles `x`, and returns the sum of the rows.
void run_with_state() {
  const auto factory = opbridge::GraphFactory::load("state.opb");
  opbridge::GraphExecutor executor = factory.create_executor();
  const at::Tensor x = at::ones({3});
  executor.set_input("x", x);
  executor.set_input("at", at::ones({1}, at::kLong));
  executor.run();
  const at::Tensor kept = executor.get_output(1);
  opbridge::GraphExecutor copy = executor;
  executor.set_input("at", at::ones({1}, at::kLong).mul_(2));
  executor.run();
  copy.run();
  std::cout << executor.output_count() << ' ' << first_of(executor.get_output(0)) << ' '
            << first_of(copy.get_output(0)) << ' ' << first_of(x) << ' ' << first_of(kept.sum())
            << ' ' << first_of(executor.get_output(1).sum()) << ' '
            << first_of(factory.params().at("rows").sum()) << '\n';
}

void refill_an_input() {
  opbridge::GraphExecutor executor = opbridge::GraphFactory::load("state.opb").create_executor();
  const at::Tensor x = at::ones({3});
  executor.set_input("x", x);
  executor.set_input("at", at::ones({1}, at::kLong));
  executor.run();
  *x.mutable_data_ptr<float>() = 0;
  std::cout << first_of(executor.get_output(2)) << '\n';
}

}  // namespace

int main() {
  run_with_state();
  refill_an_input();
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
