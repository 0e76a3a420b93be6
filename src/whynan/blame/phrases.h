#pragma once

#include "whynan/trace/records.h"

// Numbers and places as a reader of a report wants them.
namespace whynan {

// NaN, +inf, -inf, or four significant digits.
std::string number(double value);
// "30%", "0.6%"
std::string percent(double share);
// 1,234,567
std::string grouped(int64_t count);
// "1 step", "2 steps"
std::string counted(int64_t count, std::string_view noun);
// "12 bytes", "3.1 MB"
std::string size_text(int64_t bytes);
// "rank 3", "ranks 0-2, 7"; for a sorted list.
std::string rank_list(std::span<const int64_t> ranks);
// "[2, 5]"; empty for rank 0.
std::string subscript(const Shape& index);
// "train.py:13"
std::string place(std::string_view file, int64_t line);
std::string place(const Stack& stack);

}  // namespace whynan
