"""Published models, in and out. No model's own code is run, and nothing is unpickled.

    config.json  <── configs ──>  Architecture  <── from_model ──  LanguageModel
                                                ─── to_gin ─────>  bindings

`families` has one file for each kind of model, which says what the fields of its config mean and
what its tensors are called. `reading` and `writing` go through it in the two directions.
"""
