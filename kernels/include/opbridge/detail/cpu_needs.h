/* Records in the object file which x86 extensions the compiler was allowed to use, so that the
 * loader can refuse the module on a processor that lacks one. The names are those in the loader's
 * table. Not for direct use: the kit includes it, and opbridge puts it before what it builds. */
#pragma once

#if defined(__x86_64__) && !defined(__CUDACC__)
/* A macro that is defined becomes "1", and any other stays its own name. */
#define OPBRIDGE_NEED_TEXT(value) #value
#define OPBRIDGE_NEED(name, macro) name "=" OPBRIDGE_NEED_TEXT(macro) " "

/* clang-format off */
__asm__(".pushsection .opbridge.cpu,\"\",@progbits\n.asciz \" "
        OPBRIDGE_NEED("sse3", __SSE3__)
        OPBRIDGE_NEED("ssse3", __SSSE3__)
        OPBRIDGE_NEED("sse4.1", __SSE4_1__)
        OPBRIDGE_NEED("sse4.2", __SSE4_2__)
        OPBRIDGE_NEED("popcnt", __POPCNT__)
        OPBRIDGE_NEED("sse4a", __SSE4A__)
        OPBRIDGE_NEED("avx", __AVX__)
        OPBRIDGE_NEED("avx2", __AVX2__)
        OPBRIDGE_NEED("fma", __FMA__)
        OPBRIDGE_NEED("f16c", __F16C__)
        OPBRIDGE_NEED("bmi", __BMI__)
        OPBRIDGE_NEED("bmi2", __BMI2__)
        OPBRIDGE_NEED("lzcnt", __LZCNT__)
        OPBRIDGE_NEED("movbe", __MOVBE__)
        OPBRIDGE_NEED("fma4", __FMA4__)
        OPBRIDGE_NEED("xop", __XOP__)
        OPBRIDGE_NEED("gfni", __GFNI__)
        OPBRIDGE_NEED("vaes", __VAES__)
        OPBRIDGE_NEED("vpclmulqdq", __VPCLMULQDQ__)
        OPBRIDGE_NEED("avxvnni", __AVXVNNI__)
        OPBRIDGE_NEED("avx512f", __AVX512F__)
        OPBRIDGE_NEED("avx512bw", __AVX512BW__)
        OPBRIDGE_NEED("avx512cd", __AVX512CD__)
        OPBRIDGE_NEED("avx512dq", __AVX512DQ__)
        OPBRIDGE_NEED("avx512vl", __AVX512VL__)
        OPBRIDGE_NEED("avx512ifma", __AVX512IFMA__)
        OPBRIDGE_NEED("avx512vbmi", __AVX512VBMI__)
        OPBRIDGE_NEED("avx512vbmi2", __AVX512VBMI2__)
        OPBRIDGE_NEED("avx512vnni", __AVX512VNNI__)
        OPBRIDGE_NEED("avx512bitalg", __AVX512BITALG__)
        OPBRIDGE_NEED("avx512vpopcntdq", __AVX512VPOPCNTDQ__)
        OPBRIDGE_NEED("avx512bf16", __AVX512BF16__)
        OPBRIDGE_NEED("avx512fp16", __AVX512FP16__)
        OPBRIDGE_NEED("amx-tile", __AMX_TILE__)
        "\"\n.popsection");
/* clang-format on */

#undef OPBRIDGE_NEED
#undef OPBRIDGE_NEED_TEXT
#endif
