// The sizes in which the kernels cut up the score matrix.
#pragma once

#include <cstdint>

namespace sdpa::cpu {

// Rows that are packed together: the widest panel, that of AVX-512. See panels.h.
constexpr int64_t kQueryTile = 64;

// Keys that are packed together. A panel's scores for them stay in the L1 cache.
constexpr int64_t kKeyTile = 128;

// The grain at which hidden scores are skipped.
constexpr int64_t kCellRows = kQueryTile / 2;
constexpr int64_t kCellKeys = 16;

// No sequence with more rows goes to the decode kernels, which fold the rows of a group of heads
// into one matrix.
constexpr int64_t kMaxDecodeRows = 31;

// Packing keys for a matrix product begins to pay between these numbers of folded rows.
constexpr int64_t kLeastRowsToPack = 16, kRowsAlwaysPacked = 48;

// Decode looks up the addresses of a tile of keys at once, and then goes through it in steps.
// A step takes at least as many keys as the widest vector has lanes. With narrower vectors, it
// takes about this many bytes of keys for each register tile of rows.
constexpr int64_t kDecodeKeyTile = 256;
constexpr int64_t kDecodeStepBytes = 4096;
constexpr int64_t kLeastDecodeStep = 16;

// Deeper dot products go in stretches, which round less and keep an operand in the L1 cache.
constexpr int64_t kStretch = 128;

static_assert(kKeyTile % kCellKeys == 0 && kKeyTile % kQueryTile == 0);
static_assert(kDecodeKeyTile % kKeyTile == 0);

}  // namespace sdpa::cpu
