"""The main job on bundled data: a controlled ODE reads digits, and then learns its mistakes.

``digits.npz`` holds the 1,797 test images of "Optical Recognition of Handwritten Digits" by
E. Alpaydin and C. Kaynak (1998; UCI Machine Learning Repository, CC BY 4.0), as scikit-learn
distributes them.
"""
