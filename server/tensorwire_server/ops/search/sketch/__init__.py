"""The screen of a join on the CPU. With so many pairs for each row, it pays to code the rows anew
for the radius at hand, so that a pair costs only a short sum of integers and one comparison.

    codes       the rows as integers, and the bound that they give
    trial       chooses the length of the head on a sample, and codes the rows
    on_*        screen and score a tile
    join        the pairs within a radius
    graph       the nearest rows of every row
"""
