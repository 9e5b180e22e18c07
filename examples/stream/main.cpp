// usage: stream FILE
// A custom loader: learns the mean byte of a file that is read as a stream of unknown length.

#include <fstream>
#include <limber/limber.hpp>
#include <numeric>
#include <vector>

namespace {

std::vector<unsigned char> read(std::ifstream& file, std::int64_t from, std::int64_t most) {
  std::vector<unsigned char> bytes(most);
  file.clear();
  file.seekg(from).read(reinterpret_cast<char*>(bytes.data()), most);
  bytes.resize(file.gcount());
  return bytes;
}

// Of the mean of (guess − byte)² / 2.
float gradient(float guess, std::span<const unsigned char> bytes) {
  return guess -
         std::accumulate(bytes.begin(), bytes.end(), 0.0F) / static_cast<float>(bytes.size());
}

void train(limber::Job& job, std::ifstream& file) {
  float guess = 0;
  const auto saved_guess = job.track("guess", guess);
  limber::Gradients grads(job, 1);

  std::int64_t cursor = 0;
  const auto saved_cursor = job.track("cursor", cursor);
  limber::StepDriver driver(job, "stream", {.batch_size = 8, .max_batch_size = 256});

  while (const auto wanted = driver.begin_step()) {
    const auto records = read(file, cursor, *wanted);
    if (records.empty()) break;
    for (auto& step : driver.micro_batches(std::ssize(records))) {
      grads.span()[0] = gradient(guess, std::span(records).subspan(step.offset(), step.size()));
      if (step.reduce(grads))
        guess -= static_cast<float>(0.01 * step.lr_factor()) * grads.span()[0];
    }
    cursor += std::ssize(records);
  }
  driver.end_pass();

  job.log("{} bytes, mean {:.1f}", cursor, guess);
}

}  // namespace

int main(int argc, char** argv) {
  return limber::run([&](limber::Job& job) {
    std::ifstream file(argc == 2 ? argv[1] : "", std::ios::binary);
    if (!file) throw limber::UsageError("usage: stream FILE, where the file can be read");
    train(job, file);
  });
}
