"""From a row that holds a conversation to its tokens, and which of them the loss counts.

`conversation` reads the row, in any of its spellings. `template` renders it as text, and `spans`
finds the assistant's turns in that. `tokenizer` joins the three up.
"""
