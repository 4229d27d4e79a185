// The counterpart of amx.h, for any CPU.
#pragma once

#define SDPA_ISA amx_model

#include "cpu/simd/model_pairs.h"

#include "cpu/tile_gemm.h"

namespace sdpa::cpu::SDPA_ISA {
using PairMultiplier = TileMultiplier<test::ModelTiles>;
}

#include "cpu/paired_products.h"
