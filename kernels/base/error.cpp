#include "kernels/base/error.h"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace opbridge {
namespace {

std::string as_text(std::string bytes) {
  using nlohmann::json;
  std::ranges::replace(bytes, '\0', '\xff');
  return json::parse(json(std::move(bytes)).dump(-1, ' ', false, json::error_handler_t::replace));
}

}  // namespace

Error::Error(std::string message) : std::runtime_error(as_text(std::move(message))) {}

}  // namespace opbridge
