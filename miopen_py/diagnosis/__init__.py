"""What MIOpen does with a workload, what is wrong with that, and what to change.

`mirror` predicts, `case` sets a log's evidence above those predictions, `findings` judges the result and
`reports` presents it. `audit` is the plainer list of picks that `find` gives.
"""
