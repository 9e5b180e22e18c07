limber_add_tests(nfs SOURCES stand_in.cpp LINK limber::checkpoint NEEDS limber ledger_trainer)
foreach(call flock open posix_fadvise read rename statfs statx unlink)
  target_link_options(nfs_tests PRIVATE LINKER:--wrap=${call})
endforeach()
