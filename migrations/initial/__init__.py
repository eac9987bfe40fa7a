"""The tables, triggers and views of revision 0001."""
