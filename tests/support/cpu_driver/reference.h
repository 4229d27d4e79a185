// Attention and its gradients as simple loops in double precision.
#pragma once

#include "problem.h"

namespace sdpa::test {

// Describes the first element of the results that rounding cannot explain, or else is empty.
std::string first_error(const Problem& problem, const Results& results);

// For out, dQ, dK and dV: the error's norm, over that of rounding the exact result to bfloat16.
std::array<double, 4> errors_over_rounding(const Problem& problem, const Results& results);

}  // namespace sdpa::test
