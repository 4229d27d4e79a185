// Runs a routine over a rectangle of scores. Each instruction set has one implementation, in
// machine.h, which all passes share: so forward and backward round alike.
#pragma once

#include <memory>

#include "common/range.h"
#include "cpu/buffer.h"
#include "cpu/programs/routine.h"

namespace sdpa::cpu {

// Scores of one head. Either the rows or the keys are the lanes, and there are at most kMostLanes.
struct Grid {
  static constexpr int64_t kMostLanes = 128;

  int64_t batch, head;
  Range rows, keys;
  bool rows_are_lanes;

  Range lanes() const { return rows_are_lanes ? rows : keys; }
  Range lines() const { return rows_are_lanes ? keys : rows; }
};

// A grid's numbers, [line][lane] from its corner. Each line has room for whole vectors.
struct Surface {
  Surface() = default;
  template <class Real>
  Surface(Matrix<Real> numbers)
      : data(numbers.data), stride(numbers.stride), is_double(sizeof(Real) == sizeof(double)) {}

  void* data = nullptr;
  int64_t stride = 0;
  bool is_double = false;
};

// Where a capture's gradient adds up, densely.
struct GradientSums {
  void* data = nullptr;
  bool is_double = false;
};

class Interpreter {
 public:
  virtual ~Interpreter() = default;

  // The result replaces `target`: the scores, or for a gradient routine their gradients.
  virtual void run(const Grid& grid, Surface target, Surface memo = {}) = 0;

  // Adds the Finding of each key, over all rows, to findings[key / group - first key / group].
  virtual void survey(const Grid& grid, int64_t group, uint8_t* findings) = 0;

  virtual bool shows_fault(const Grid& grid, Surface scores) const = 0;

  std::vector<GradientSums> sums;  // By capture.
};

// For the instruction set in use. The routine must outlive it.
std::unique_ptr<Interpreter> make_interpreter(const Routine& routine);

}  // namespace sdpa::cpu
