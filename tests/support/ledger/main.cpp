// The ledger as a program. Arguments are key=value: samples, epochs, batch, max_batch, max_local,
// prefetch, step_us (how long each micro-batch takes), kib_per_sample (the memory that it needs),
// and until (a file: once it exists, the job finishes at the end of the epoch).

#include <map>
#include <string>
#include <thread>

#include "support/ledger/ledger.hpp"

int main(int argc, char** argv) {
  std::map<std::string, std::string> arguments;
  for (const std::string argument : std::span(argv + 1, argc - 1)) {
    arguments[argument.substr(0, argument.find('='))] = argument.substr(argument.find('=') + 1);
  }
  const auto number = [&](const std::string& key) -> std::optional<std::int64_t> {
    const auto entry = arguments.extract(key);
    return entry ? std::optional(std::stoll(entry.mapped())) : std::nullopt;
  };
  using limber::test::Moment;
  const std::chrono::microseconds pace(number("step_us").value_or(0));
  const std::int64_t sample_bytes = number("kib_per_sample").value_or(0) << 10;
  const auto until = arguments.extract("until");
  const limber::test::LedgerOptions options{
      .samples = number("samples").value_or(1003),
      .epochs = static_cast<int>(number("epochs").value_or(2)),
      .loader = {.batch_size = number("batch").value_or(64),
                 .max_batch_size = number("max_batch"),
                 .max_local_batch_size = number("max_local"),
                 .prefetch_threads = static_cast<int>(number("prefetch").value_or(0))},
      .at = [&](const Moment& moment) {
        if (moment.place == Moment::Place::kBackward) {
          const std::vector<char> activations(sample_bytes * moment.step->size(), 1);
          std::this_thread::sleep_for(pace);
        }
        if (moment.place != Moment::Place::kEpochEnd || !until) return;
        if (moment.job.group().broadcast(std::filesystem::exists(until.mapped()))) {
          moment.job.finish("the file exists");
        }
      }};
  return limber::run([&](limber::Job& job) {
    if (!arguments.empty())
      throw limber::UsageError("unknown argument " + arguments.begin()->first);
    limber::test::train_ledger(job, options);
  });
}
