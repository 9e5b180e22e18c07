// The manual's code is code that the build compiles, and its links lead somewhere.

#include <gmock/gmock.h>

#include <sstream>
#include <vector>

#include "support/scratch.hpp"

namespace limber::test {
namespace {

namespace fs = std::filesystem;

std::vector<fs::path> files_in(std::string_view folder, std::string_view extension) {
  std::vector<fs::path> files;
  for (const auto& entry : fs::recursive_directory_iterator(source_path(folder))) {
    if (entry.path().extension() == extension) files.push_back(entry.path());
  }
  return files;
}

std::vector<fs::path> pages() {
  std::vector<fs::path> all = files_in("docs", ".md");
  all.push_back(source_path("README.md"));
  return all;
}

std::vector<std::string> all_between(const std::string& text, std::string_view open,
                                     std::string_view close) {
  std::vector<std::string> found;
  for (std::size_t at = text.find(open); at != std::string::npos; at = text.find(open, at)) {
    at += open.size();
    found.push_back(text.substr(at, text.find(close, at) - at));
  }
  return found;
}

std::string unindented(const std::string& code) {
  std::istringstream lines(code);
  std::string result;
  for (std::string line; std::getline(lines >> std::ws, line);) result += line + '\n';
  return result;
}

TEST(Docs, ShowOnlyCodeThatIsCompiled) {
  std::string compiled;
  for (const char* folder : {"examples", "tests"}) {
    for (const fs::path& file : files_in(folder, ".cpp")) compiled += unindented(read_file(file));
  }
  int samples = 0;
  for (const fs::path& page : pages()) {
    for (const std::string& sample : all_between(read_file(page), "```cpp\n", "```")) {
      EXPECT_NE(compiled.find(unindented(sample)), std::string::npos) << page << '\n' << sample;
      ++samples;
    }
  }
  EXPECT_GE(samples, 3);
}

TEST(Docs, LinkToFilesThatExistAndTheReadmeToEveryPage) {
  const std::string readme = read_file(source_path("README.md"));
  for (const fs::path& page : pages()) {
    for (const std::string& link : all_between(read_file(page), "](", ")")) {
      const bool lambda = link.empty() || link.find(' ') != std::string::npos;
      if (lambda || link.starts_with("https://")) continue;
      EXPECT_TRUE(fs::exists(page.parent_path() / link.substr(0, link.find('#'))))
          << page << " links to " << link;
    }
    if (page.filename() != "README.md") {
      EXPECT_THAT(readme, testing::HasSubstr("(docs/" + page.filename().string()));
    }
  }
}

}  // namespace
}  // namespace limber::test
