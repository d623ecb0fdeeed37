#define UNDEFINED_NAMES
#include "packed.c"  // NOLINT(bugprone-suspicious-include)
