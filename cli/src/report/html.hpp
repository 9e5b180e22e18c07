#pragma once

#include <string>
#include <string_view>

namespace limber::cli {

/// Any bytes as the text of an element or a quoted attribute.
std::string escape_html(std::string_view text);

/// One page, with no script and no outside resource. `title` is text, and `body` HTML.
std::string html_page(const std::string& title, const std::string& body);

/// A paragraph of fine print.
std::string muted(const std::string& text);

/// `title` and `body` are HTML.
std::string section(std::string_view id, std::string_view title, const std::string& body);

}  // namespace limber::cli
