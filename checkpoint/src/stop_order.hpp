#pragma once

#include "layout.hpp"

// A file in a generation's folder, by which others tell its holder to stop. It is there from the
// start and is overwritten in place, since a full disk has no room for a new one.
namespace limber::checkpoint {

void create_stop_order(const Path& folder, bool given);
/// Does nothing if there is no such file.
void give_stop_order(const Path& folder);
bool has_stop_order(const Path& folder);

}  // namespace limber::checkpoint
