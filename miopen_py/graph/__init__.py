"""A model as a graph of typed operations, whose nodes become problems. It knows no tensor library.

front end --> `Graph` --`passes`--> `Graph` --`lowering`--> steps --`executor`--> results
"""
