"""Seeded tables, and statements that have exactly one right answer.

Each expression has a kind, which fixes its type in PostgreSQL:

| Kind | Type |
|---|---|
| small | smallint or int, near zero, so that values often match |
| int, big | smallint or int; bigint |
| num, float, real | numeric; double precision; real |
| ts, local, date | timestamptz; timestamp; date |
| text, bool, json | text; boolean; jsonb |
| interval | Equal intervals can be spelled differently, so rows are never told apart by one |
| inexact | A number whose last digits may vary, so it stands only in the outermost select list |
"""
