limber_add_program(checkpoint_peer SOURCES checkpoint_peer.cpp LINK limber::checkpoint)
limber_add_tests(checkpoint LINK limber::checkpoint NEEDS checkpoint_peer)
