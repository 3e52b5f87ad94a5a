"""GLM-4.6V-Flash: a tower that takes pictures at their own size, before a decoder with three rotary axes."""
