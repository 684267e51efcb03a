# shellcheck shell=bash
# scikit-learn, for the digits that the PyTorch example trains on. It comes after the python group.

probe_training() { need_python; }

provide_training() { add_to_test_venv scikit-learn; }
