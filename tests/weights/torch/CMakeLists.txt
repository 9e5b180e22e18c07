limber_add_tests(weights_torch LINK limber::torch NEEDS limber)
