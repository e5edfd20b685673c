"""CDGCN: the cross-dimensional coarse-fine-grained complementary network."""
