from msmemscope.command import main

raise SystemExit(main())
