"""The parts of fairseq's distributed start-up."""
