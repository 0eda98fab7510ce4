"""Measures Caravan's speed, memory and accuracy through unmodified llama.cpp programs. Linux only."""
