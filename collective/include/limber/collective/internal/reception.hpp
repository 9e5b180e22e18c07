#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "limber/base/internal/time.hpp"

namespace limber {

/// How to call a process.
struct Contact {
  std::string id;
  std::string node;
  std::vector<std::string> hosts;  ///< For other nodes, the likeliest first.
  std::uint16_t port = 0;
  std::string secret;
};

enum class Reach : std::uint8_t {
  kUnknown,
  kAnswers,
  kSilent,  ///< It is frozen, or cut off.
  kGone,    ///< Its host says that it has ended.
};

/// Answers other processes for as long as this one lives, whatever its group does, and calls them.
/// It listens on loopback alone until another node needs it. The methods are for one thread.
class Reception {
 public:
  using Parts = std::map<std::string, std::string>;

  struct Options {
    std::string interface;
    Seconds patience{6};  ///< Of silence.
    /// Polled on the reception's thread, until it is true.
    std::function<bool()> wanted_by_other_nodes = [] { return false; };
  };

  explicit Reception(Options options);
  ~Reception();

  [[nodiscard]] const Contact& contact() const;

  /// Watching a process on another node does that too.
  void open_to_other_nodes();

  /// Keeps calling these processes, and no others.
  void watch(const std::vector<Contact>& peers);
  [[nodiscard]] Reach reach(const std::string& id) const;

  /// Puts a request to all who are watched, until the next watch().
  void knock(std::string request);
  /// The requests of those who are still calling.
  [[nodiscard]] std::vector<std::string> knocks() const;
  /// An atomic read.
  [[nodiscard]] bool has_knocks() const;

  /// Lets others fetch `parts`, which must not change while it refers to them. Null withdraws it.
  void offer(std::string name, std::shared_ptr<const Parts> parts);
  /// Throws an Error if the peer does not offer that, or stops sending.
  [[nodiscard]] Parts fetch(const Contact& peer, const std::string& name) const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace limber
