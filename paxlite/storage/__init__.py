"""Reading and writing: `paths` on a disk or in a bucket, `text_files`, the `hub`, `pictures`.

`json_values` names the types of what is read.
"""
