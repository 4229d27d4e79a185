// Each AMX instruction twice: as amx_tiles.h spells it, and as the compiler's intrinsic does.
// test_bfloat16_models.py compares the machine code. Nothing here runs.
#include <immintrin.h>

#include "cpu/simd/amx_tiles.h"

using sdpa::cpu::AmxTiles;

extern "C" {

void ours_configure(const void* config) { AmxTiles::configure(config); }
void theirs_configure(const void* config) { _tile_loadconfig(config); }

void ours_release() { AmxTiles::release(); }
void theirs_release() { _tile_release(); }

void ours_zero() { AmxTiles::zero<3>(); }
void theirs_zero() { _tile_zero(3); }

void ours_load(const void* from, int64_t stride) { AmxTiles::load<5>(from, stride); }
void theirs_load(const void* from, int64_t stride) { _tile_loadd(5, from, stride); }

void ours_store(void* to, int64_t stride) { AmxTiles::store<2>(to, stride); }
void theirs_store(void* to, int64_t stride) { _tile_stored(2, to, stride); }

void ours_multiply_add() { AmxTiles::multiply_add<1, 4, 7>(); }
void theirs_multiply_add() { _tile_dpbf16ps(1, 4, 7); }
}
