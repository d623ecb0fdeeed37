// The plugin's core hides its symbols, but for those that the Python binding calls.
#pragma once

#define OPBRIDGE_CORE_API __attribute__((visibility("default")))
