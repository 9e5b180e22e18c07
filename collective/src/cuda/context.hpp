#pragma once

#include <functional>
#include <memory>

#include "driver_api.hpp"
#include "limber/base/internal/time.hpp"
#include "pass.hpp"

namespace limber::cuda {

/// Something of the driver's, which is given back with the handle.
template <class T>
using Owned = std::unique_ptr<T, std::function<void(T*)>>;
using Memory = Owned<void>;
using Stream = Owned<CUstream_st>;
using Event = Owned<CUevent_st>;

/// Spaces the polls of a wait, so that its end is seen at once or within a hundredth of its length.
class Backoff {
 public:
  void pause();

 private:
  Clock::time_point began_ = Clock::now();
};

/// A GPU's primary context, which the CUDA runtime uses too, so streams and memory pass freely
/// between the two. The methods work on any thread and leave its current device as it was. Those
/// that take a stream only queue work.
class Context : public std::enable_shared_from_this<Context> {
 public:
  /// Makes the context current for a scope.
  class Scope {
   public:
    explicit Scope(const Context& context);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    const DriverApi& api_;
    bool pushed_;
  };

  /// For a shared_ptr, which the handles share. No wait lasts longer than `patience`.
  Context(const DriverApi& api, int index, Seconds patience);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

  [[nodiscard]] int index() const { return index_; }
  void make_current() const;

  [[nodiscard]] Memory allocate(std::size_t bytes) const;
  [[nodiscard]] Memory allocate_pinned(std::size_t bytes) const;
  /// It has the highest priority, and does not synchronise with the default stream.
  [[nodiscard]] Stream make_stream() const;
  [[nodiscard]] Event make_event(bool timed = false) const;

  void zero(void* device, std::size_t bytes, CUstream stream) const;
  void copy_to_host(void* pinned, const void* device, std::size_t bytes, CUstream stream) const;
  void copy_to_device(void* device, const void* pinned, std::size_t bytes, CUstream stream) const;
  void launch(Pass pass, CUstream stream) const;
  void record(CUevent event, CUstream stream) const;
  /// Holds `later` back until what is now queued on `earlier` is done.
  void order(CUstream earlier, CUstream later, CUevent event) const;

  [[nodiscard]] bool done(CUstream stream) const;
  [[nodiscard]] bool done(CUevent event) const;
  [[nodiscard]] double seconds_between(CUevent earlier, CUevent later) const;
  /// For work that needs no other rank. Throws an Error that names `what` at the deadline.
  void wait_until(const std::function<bool()>& condition, std::string_view what) const;

 private:
  template <class T, class Release>
  Owned<T> own(T* handle, Release release) const;
  [[nodiscard]] bool is_ready(CUresult query) const;

  DriverApi api_;
  int index_;
  Seconds patience_;
  CUdevice device_ = 0;
  Owned<CUctx_st> context_;
  Owned<CUmod_st> module_;
  CUfunction kernel_ = nullptr;
};

}  // namespace limber::cuda
