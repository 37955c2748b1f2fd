"""The second and third questions: are a call's outputs the reference's, and how far has the chain drifted?"""
