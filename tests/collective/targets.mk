# The simulation of 1,024 workers takes a few minutes and 6 GB, so `test` runs it with 128.
.PHONY: test-scale

test-scale:
	@$(SETUP) build gtest
	$(CONFIGURE) -B $(RELEASE) -DPUSHMESH_TESTS=ON
	$(BUILD) $(RELEASE) --target collective_test
	PUSHMESH_SCALE=128 $(RELEASE)/bin/collective_test --gtest_filter='*Scale*'
