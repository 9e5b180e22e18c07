#pragma once

#include <exception>
#include <iterator>
#include <utility>

namespace limber::detail {

/// The library's side of a range-for loop.
class Loop {
 public:
  Loop() = default;
  Loop(const Loop&) = delete;
  Loop& operator=(const Loop&) = delete;
  virtual ~Loop() = default;

  /// Each moves to an iteration, and returns false if there is none.
  virtual bool enter() = 0;
  virtual bool advance() = 0;

  /// The loop was left early: by `break` or `return`, or else by an exception.
  virtual void abandon(bool by_exception) noexcept = 0;
};

/// Drives a Loop whose every iteration shows the same object.
template <class Value>
class LoopIterator {
 public:
  LoopIterator(Loop& loop, Value& value) : value_(&value) {
    if (loop.enter()) loop_ = &loop;
  }
  LoopIterator(const LoopIterator&) = delete;
  LoopIterator& operator=(const LoopIterator&) = delete;
  ~LoopIterator() {
    if (loop_ != nullptr) loop_->abandon(std::uncaught_exceptions() > exceptions_);
  }

  Value& operator*() const { return *value_; }
  LoopIterator& operator++() {
    if (!loop_->advance()) loop_ = nullptr;
    return *this;
  }
  bool operator==(std::default_sentinel_t /*end*/) const { return loop_ == nullptr; }

 private:
  Loop* loop_ = nullptr;
  Value* value_;
  int exceptions_ = std::uncaught_exceptions();
};

/// For use in a range-for, once.
template <class Value>
class [[nodiscard]] LoopRange {
 public:
  LoopRange(Loop& loop, Value& value) : loop_(&loop), value_(&value) {}

  LoopIterator<Value> begin() { return {*loop_, *value_}; }
  std::default_sentinel_t end() { return {}; }

 private:
  Loop* loop_;
  Value* value_;
};

}  // namespace limber::detail
