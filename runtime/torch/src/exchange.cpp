#include "exchange.hpp"

#include <algorithm>
#include <cstring>
#include <deque>

namespace limber {
namespace {

// Half of what one collective may hold, which leaves room for its headers.
constexpr std::size_t kGatheredBytes = std::size_t{4} << 20;
constexpr std::size_t kPieceValues = std::size_t{32} << 10;
constexpr std::size_t kPiecesUnderWay = 8;

void add_doubles(std::string& total, std::string_view part) {
  for (std::size_t at = 0; at < std::min(total.size(), part.size()); at += sizeof(double)) {
    double sum = 0;
    double term = 0;
    std::memcpy(&sum, &total[at], sizeof sum);
    std::memcpy(&term, &part[at], sizeof term);
    sum += term;
    std::memcpy(&total[at], &sum, sizeof sum);
  }
}

}  // namespace

std::vector<std::string> gather_from_ranks(ControlPlane& plane, const std::string& tag,
                                           std::string_view own) {
  if (plane.size() == 1) return {std::string(own)};
  const std::size_t piece = kGatheredBytes / plane.size();
  std::vector<std::string> all(plane.size());
  // A rank's short piece is its last.
  for (bool more = true; more; own.remove_prefix(std::min(piece, own.size()))) {
    const std::vector<std::string> pieces = plane.allgather(tag, own.substr(0, piece));
    more = std::ranges::any_of(pieces, [&](const auto& one) { return one.size() == piece; });
    for (std::size_t rank = 0; rank < all.size(); ++rank) all[rank] += pieces[rank];
  }
  return all;
}

void sum_over_ranks(ControlPlane& plane, const std::string& tag, std::span<double> values) {
  if (plane.size() == 1) return;
  std::deque<std::shared_ptr<const detail::Operation>> under_way;
  for (std::span<double> unsent = values; !values.empty();) {
    while (!unsent.empty() && under_way.size() < kPiecesUnderWay) {
      const std::span<double> piece = unsent.first(std::min(kPieceValues, unsent.size()));
      under_way.push_back(plane.start(
          Lane::kCalls, tag, {reinterpret_cast<const char*>(piece.data()), piece.size_bytes()},
          add_doubles));
      unsent = unsent.subspan(piece.size());
    }
    const std::string& sums = plane.wait(*under_way.front());
    std::memcpy(values.data(), sums.data(), sums.size());
    values = values.subspan(sums.size() / sizeof(double));
    under_way.pop_front();
  }
}

}  // namespace limber
