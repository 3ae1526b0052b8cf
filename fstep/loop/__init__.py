"""Small pieces for a hand-written loop, and `fit`, which is made of them."""
