// AVX-512 with AMX-BF16 tiles, for the tiled kernels in bfloat16.
#pragma once

#define SDPA_ISA amx

#include "cpu/simd/amx_tiles.h"
#include "cpu/simd/avx512_pairs.h"

#include "cpu/tile_gemm.h"

namespace sdpa::cpu::SDPA_ISA {
using PairMultiplier = TileMultiplier<AmxTiles>;
}

#include "cpu/paired_products.h"
