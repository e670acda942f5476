"""The files of transformers and peft: models in, models and adapters out. No other folder knows their conventions.

The Hub's files may name and shape a weight differently from the model, with one tensor per expert for example. No
table of models is kept here. transformers' own loader and its reverse run on `Deferred` tensors, which read nothing.
Each result then knows which parts of which inputs make any box of it.
"""
