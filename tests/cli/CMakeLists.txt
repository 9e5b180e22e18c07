limber_add_program(fake_rank SOURCES fake_rank.cpp LINK limber::checkpoint)
limber_add_tests(cli LINK limber_tables limber::runtime limber::checkpoint
                 nlohmann_json::nlohmann_json NEEDS limber fake_rank ledger_trainer)
