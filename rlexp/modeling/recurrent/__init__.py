"""Recurrent layers: Gated DeltaNet, Mamba 2 and short convolutions."""
