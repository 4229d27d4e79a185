// Attention and its gradients as simple loops in double precision.
#pragma once

#include "problem.h"

namespace sdpa::test {

// Describes the first element of the results that rounding cannot explain, or else is empty.
std::string first_error(const Problem& problem, const Results& results);

}  // namespace sdpa::test
