"""The halfdrop study's stages. It compares the 16 subsets of layers that training may randomly skip."""
