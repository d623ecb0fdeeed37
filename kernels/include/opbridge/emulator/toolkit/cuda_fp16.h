// Stands in for the toolkit's header.
#pragma once

#include <opbridge/emulator/narrow.h>

OPBRIDGE_NARROW_FLOAT(__half, half, opbridge::Half)
using half = __half;
using half2 = __half2;
