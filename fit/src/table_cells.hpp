#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace limber::tables {

enum Column {
  kNodes,
  kReplicas,
  kPlacement,
  kLocalBatch,
  kStepCount,
  kAccumCount,
  kOptimCount,
  kStepTime,  // this and all later columns hold times
  kSyncTime,
  kAccumStepTime,
  kOptimStepTime,
  kOptimSyncTime,
  kOptimUpdateTime,
  kDataWaitTime,
  kAccumStepTimeSqr,
  kOptimStepTimeSqr,
  kNumColumns
};

std::string_view column_name(Column column);

/// A unit of time, as `multiple` times ten to the `exponent` seconds.
struct Unit {
  int exponent = 0;
  int multiple = 1;

  friend bool operator==(const Unit&, const Unit&) = default;
};

struct Heading {
  Column column;
  std::optional<Unit> unit;
};

/// The column that a header cell names, whatever its case, spacing and punctuation.
std::optional<Heading> parse_heading(std::string_view cell);

/// The unit that a cell such as "ms" or "(seconds)" names.
std::optional<Unit> parse_unit(std::string_view cell);

/// Trims a cell, and replaces typographic blanks and signs and a spreadsheet's text markers.
void tidy(std::string& cell);

/// A cell's letters and digits, in lower case.
std::string letters_of(std::string_view cell);

/// Whether a cell is empty, or says that it has no value.
bool is_missing(std::string_view cell);

/// The start of a cell in quotes, made safe for a terminal.
std::string quoted(std::string_view cell);

/// The decimal mark that a number proves its table to use: '.', ',' or 0 if it proves neither.
char proven_decimal_mark(std::string_view cell);

/// The digits of a whole number such as 1,024 or 1 024, or nothing if its groups are uneven.
std::optional<std::string> ungrouped(std::string_view whole);

/// Whether a number such as 1,024 could be either a fraction or thousands.
bool is_ambiguous(std::string_view cell);

/// A finite number, times ten to `exponent`. `decimal_mark` settles only an ambiguous one.
std::optional<double> parse_number(std::string_view cell, char decimal_mark, int exponent = 0);

}  // namespace limber::tables
