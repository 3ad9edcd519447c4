"""The code behind both the start-up hook and `import allot`, so that a process with both holds one copy."""
