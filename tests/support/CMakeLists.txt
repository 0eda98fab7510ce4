# Programs that the Python tests run.
