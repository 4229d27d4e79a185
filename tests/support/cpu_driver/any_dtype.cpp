// Passes any number as a dtype to one of the switches over them, and prints an element's size.
//
//   any_dtype bytes|float|double|mask NUMBER
#include <string>

#include "cpu/elements.h"

int main(int, char** arguments) {
  using namespace sdpa;
  const std::string which = arguments[1];
  const auto dtype = static_cast<Dtype>(std::stoi(arguments[2]));
  const auto print = [](auto element) { std::printf("%d\n", int{sizeof element}); };
  if (which == "bytes") std::printf("%d\n", int(element_bytes(dtype)));
  if (which == "float") cpu::with_element<float>(dtype, print);
  if (which == "double") cpu::with_element<double>(dtype, print);
  if (which == "mask") cpu::with_mask_element<float>(dtype, print);
}
