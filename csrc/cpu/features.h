// Which instruction set extensions this process may use.
#pragma once

#include <string_view>

namespace sdpa::cpu {

// Takes the names of the compiler's -m options. The CPU must have the extension, and the operating
// system must preserve its registers.
bool has_feature(std::string_view name);

}  // namespace sdpa::cpu
